"""Configuration and execution of a fit."""
