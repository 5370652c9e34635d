//! Declarations that would otherwise be mostly boilerplate.

/// Declares a structure that the card reads or writes, one line a field or word:
///
/// ```text
/// 0x08 => cqn: U32,                                a whole field
/// 0x0c => U32 { log_size[28:24], is_armed[9] },    bit fields: `log_size()`, `set_log_size`, `with_log_size`, `LOG_SIZE`
/// ```
///
/// Gaps become reserved bytes. Fields that overlap, or that pass the end of their word or structure, do not compile.
macro_rules! layout {
    ($(#[$meta:meta])* $vis:vis struct $name:ident[$size:expr] { $($fields:tt)* }) => {
        layout!(@next [$(#[$meta])* $vis struct] $name [$size] [0] [] [] $($fields)*);
    };
    (@next $head:tt $name:ident $size:tt [$end:expr] [$($done:tt)*] $methods:tt
     $(#[doc = $doc:literal])* $offset:literal => $field:ident: $type:ty, $($rest:tt)*) => {
        layout!(@next $head $name $size [$offset + size_of::<$type>()]
            [$($done)* pub(crate) [<_before_ $offset>]: [u8; $offset - ($end)], $(#[doc = $doc])* pub(crate) $field: $type,]
            $methods $($rest)*);
    };
    (@next $head:tt $name:ident $size:tt [$end:expr] [$($done:tt)*] [$($methods:tt)*]
     $(#[doc = $doc:literal])* $offset:literal => $type:ident {
         $($(#[doc = $bit_doc:literal])* $field:ident[$high:literal $(: $low:literal)?]),+ $(,)?
     }, $($rest:tt)*) => {
        layout!(@next $head $name $size [$offset + size_of::<$type>()]
            [$($done)* pub(crate) [<_before_ $offset>]: [u8; $offset - ($end)], pub(crate) [<_word_ $offset>]: $type,]
            [$($methods)* $(layout!(@bits [<_word_ $offset>] $type $field $high $($low)?);)+] $($rest)*);
        const _: () = {
            let masks = [$($crate::bits::bits($high, [$($low,)? $high][0]).mask as u64),+];
            let (mut all, mut at) = (0, 0);
            while at < masks.len() {
                assert!(all & masks[at] == 0 && masks[at] >> (8 * size_of::<$type>()) == 0);
                (all, at) = (all | masks[at], at + 1);
            }
        };
    };
    (@next [$($head:tt)*] $name:ident [$size:expr] [$end:expr] [$($done:tt)*] [$($methods:tt)*]) => {
        pastey::paste! {
            #[derive(Clone, Copy, zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
            #[derive(zerocopy::KnownLayout, zerocopy::Unaligned)]
            #[repr(C)]
            $($head)* $name { $($done)* pub(crate) _end: [u8; $size - ($end)] }

            #[allow(dead_code, clippy::wrong_self_convention, reason = "few fields are both read and written")]
            impl $name { $($methods)* }
        }
    };
    (@bits $word:ident $type:ident $field:ident $bit:literal) => {
        layout!(@access $word $field $bit $bit bool [|value| value != 0] bool);
    };
    (@bits $word:ident $type:ident $field:ident $high:literal $low:literal) => {
        layout!(@access $word $field $high $low impl Into<u32> [<$type as $crate::bits::Word>::native]
            <$type as $crate::bits::Word>::Native);
    };
    (@access $word:ident $field:ident $high:literal $low:literal $input:ty [$convert:expr] $output:ty) => {
        pastey::paste! {
            pub(crate) const [<$field:upper>]: $crate::bits::Bits = $crate::bits::bits($high, $low);

            #[inline(always)]
            pub(crate) fn $field(&self) -> $output {
                let convert: fn(u32) -> $output = $convert;
                convert(Self::[<$field:upper>].of($crate::bits::Word::widen(self.$word)))
            }

            #[inline(always)]
            pub(crate) fn [<set_ $field>](&mut self, value: $input) {
                let others = $crate::bits::Word::widen(self.$word) & !Self::[<$field:upper>].mask;
                self.$word = $crate::bits::Word::narrow(others | Self::[<$field:upper>].place(value));
            }

            #[inline(always)]
            pub(crate) fn [<with_ $field>](mut self, value: $input) -> Self {
                self.[<set_ $field>](value);
                self
            }
        }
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
