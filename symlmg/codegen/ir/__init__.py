"""Traces as routines and programs: the one form from which all code is made."""
