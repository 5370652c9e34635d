//! The failures of traffic that the state of a link may explain.

use std::fmt;

/// The peer has closed the connection, as it does when it dies.
#[derive(Debug)]
pub enum HungUp {
    InMidRun,
    Before(String),
}

impl fmt::Display for HungUp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::InMidRun => f.write_str("the peer hung up in the middle of the test"),
            Self::Before(what) => write!(f, "the peer hung up before it sent {what}"),
        }
    }
}

impl std::error::Error for HungUp {}

/// Nothing came in time.
#[derive(Debug)]
pub struct Silence(pub String);

impl fmt::Display for Silence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Silence {}
