"""Attaching to a pool from another process: wire types, server, discovery and client."""
