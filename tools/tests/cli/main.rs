//! The command, as its users run it.

mod bench;
mod bring_up;
mod commands;
mod host;
mod ipoib;
mod pingpong;
mod roce;
mod served;
