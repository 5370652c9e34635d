//! Tests of blueflame.
