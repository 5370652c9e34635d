//! Declarations that would otherwise be mostly boilerplate.

/// Declares a structure that the card reads or writes, one line a field: offset, name, type.
///
/// Gaps become reserved bytes. Fields that overlap, or that pass the stated size, do not compile.
macro_rules! layout {
    ($(#[$meta:meta])* $vis:vis struct $name:ident[$size:expr] { $($fields:tt)* }) => {
        layout!(@next [$(#[$meta])* $vis struct $name] [$size] [0] []
            [_0 _1 _2 _3 _4 _5 _6 _7 _8 _9 _10 _11 _12 _13 _14 _15 _16 _17 _18 _19 _20 _21 _22 _23
             _24 _25 _26 _27 _28 _29 _30 _31 _32 _33 _34 _35 _36 _37 _38 _39 _40 _41 _42 _43 _44
             _45 _46 _47 _48 _49 _50 _51 _52 _53 _54 _55]
            $($fields)*);
    };
    (@next $head:tt $size:tt [$end:expr] [$($done:tt)*] [$gap:ident $($gaps:ident)*]
     $(#[doc = $doc:literal])* $offset:literal => $field:ident: $type:ty, $($rest:tt)*) => {
        layout!(@next $head $size [$offset + size_of::<$type>()]
            [$($done)* pub(crate) $gap: [u8; $offset - ($end)], $(#[doc = $doc])* pub(crate) $field: $type,]
            [$($gaps)*] $($rest)*);
    };
    (@next [$($head:tt)*] [$size:expr] [$end:expr] [$($done:tt)*] [$gap:ident $($gaps:ident)*]) => {
        #[derive(Clone, Copy, zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[derive(zerocopy::KnownLayout, zerocopy::Unaligned)]
        #[repr(C)]
        $($head)* { $($done)* pub(crate) $gap: [u8; $size - ($end)] }
    };
}

/// Declares chainable setters, each named after its field.
macro_rules! setters {
    ($($(#[doc = $doc:literal])+ $field:ident: $type:ty,)+) => {$(
        $(#[doc = $doc])+
        #[must_use]
        pub fn $field(mut self, $field: $type) -> Self {
            self.$field = $field.into();
            self
        }
    )+};
}

/// Implements `Debug` for a handle by showing what the given methods return.
macro_rules! debug_by {
    ($type:ident: $($method:ident),*) => {
        impl std::fmt::Debug for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($type))
                    $(.field(stringify!($method), &self.$method()))*
                    .finish_non_exhaustive()
            }
        }
    };
}
