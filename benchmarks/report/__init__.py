"""Turns results into text for the terminal, tables for the docs, and the chart."""
