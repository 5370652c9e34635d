//! QP0 and QP1, for the user.
