"""The program that brings slices back and gives idle ones up, as a Cloud Run job on a schedule.

It runs on a stock Python image, so it and all that it imports use the standard library alone.
"""
