//! The command, as its users run it.

mod bench;
mod bring_up;
mod commands;
mod decode;
mod fabric;
mod fuzz;
mod host;
mod lab;
mod pingpong;
mod porting;
mod promises;
mod results;
mod served;
