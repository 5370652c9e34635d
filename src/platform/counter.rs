//! How one thread wakes another, or a user's event loop.

use std::os::fd::AsFd;

/// A count whose descriptor is readable while it is not zero, like Linux's eventfd. No method blocks.
pub trait EventCounter: AsFd + Send + Sync {
    /// Adds to the count. If that would overflow, it does nothing.
    fn add(&self, count: u64);

    /// Gives the count, and makes it zero.
    fn take(&self) -> u64;
}
