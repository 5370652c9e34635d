//! Tests of roce.
