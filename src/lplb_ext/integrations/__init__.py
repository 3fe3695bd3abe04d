"""Adapters for frameworks. Importing one of these modules does not import its framework."""
