//! A userspace driver for Mellanox ConnectX-3 cards.
