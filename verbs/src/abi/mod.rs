//! The structures and values of `<infiniband/verbs.h>`. Their layout has only grown since rdma-core 44.
//!
//! A pointer that is only passed on is a `usize`. What a program may write while it is shared is atomic.
#![allow(dead_code, reason = "programs read the fields")]

mod attributes;
mod objects;
mod work;

pub use attributes::*;
pub use objects::*;
pub use work::*;

/// What gcc says of the header.
const _: () = assert!(
    size_of::<DeviceAttr>() == 232
        && size_of::<DeviceAttrEx>() == 400
        && size_of::<PortAttr>() == 48
        && size_of::<QpAttr>() == 136
        && size_of::<SendWr>() == 128
        && size_of::<Wc>() == 48
);
