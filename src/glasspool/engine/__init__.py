"""The engine. It imports only the standard library; `scheduler` says who may touch what."""
