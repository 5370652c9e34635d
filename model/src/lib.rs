//! The ConnectX-3 in software.
