//! Tests of bring_up.
