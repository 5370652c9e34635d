//! The command, as its users run it.

mod bench;
mod commands;
mod lab;
mod pingpong;
mod results;
mod served;
