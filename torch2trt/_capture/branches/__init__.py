"""Traces each way through a model that branches on values, and joins the ways into one graph."""
