//! The command, as its users run it.

mod bench;
mod bring_up;
mod commands;
mod decode;
mod diagnoses;
mod explain;
mod fabric;
mod files;
mod fuzz;
mod golden;
mod host;
mod lab;
mod limits;
mod logs;
mod peers;
mod perftest;
mod pingpong;
mod porting;
mod promises;
mod report;
mod results;
mod run;
mod served;
mod share;
mod text;
mod wrong_ports;
