//! Tests of ipoib.
