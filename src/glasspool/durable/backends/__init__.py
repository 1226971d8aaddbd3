"""The databases that a store can be kept in. Each implements `protocol.Backend`."""
