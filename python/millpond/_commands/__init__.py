"""python -m millpond"""
