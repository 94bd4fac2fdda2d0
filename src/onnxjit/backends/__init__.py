"""Turns a schedule into a plan, for each kind of device."""
