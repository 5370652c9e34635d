//! The command, as its users run it.

mod bench;
mod bring_up;
mod commands;
mod decode;
mod fabric;
mod files;
mod fuzz;
mod host;
mod lab;
mod limits;
mod peers;
mod pingpong;
mod porting;
mod promises;
mod results;
mod run;
mod served;
mod share;
mod text;
