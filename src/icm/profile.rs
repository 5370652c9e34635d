//! How many objects a device is set up for.

/// The least number of each object that can exist at once. Tables round up to a power of two.
///
/// A larger profile pins about 1/500 of its tables' size at once, and the rest as it is used. Its event
/// queues grow with it too, up to 8 MiB each. The card's limits are in its
/// [`Capabilities`](crate::Capabilities); opening a device beyond them is an error.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Profile {
    /// Queue pairs of all kinds.
    pub qps: u32,
    /// Shared receive queues.
    pub srqs: u32,
    /// Completion queues. Each XRC domain takes one.
    pub cqs: u32,
    /// Memory regions. Each SRQ that owns its buffers takes one.
    pub regions: u32,
    /// Translation entries. A ring takes one for each 4 KiB, and a region one for each 2 MiB.
    pub translations: u32,
    /// Multicast groups that QPs are attached to. Each pins 2 KiB from the start.
    pub multicast_groups: u32,
}

impl Default for Profile {
    fn default() -> Self {
        Self { qps: 1024, srqs: 1024, cqs: 256, regions: 2048, translations: 65536, multicast_groups: 128 }
    }
}

impl Profile {
    /// The one that gives Linux's tables: 2^18 QPs, 2^16 SRQs and CQs, 2^19 regions, 2^20 translations and 2^13
    /// multicast entries.
    pub fn linux() -> Self {
        // Each leaves room for the firmware's own.
        let under = |log: u32| (1 << log) - 2048;
        Self {
            qps: under(18),
            srqs: under(16),
            cqs: under(16),
            regions: under(19),
            // The asynchronous EQ takes as many again.
            translations: under(20) - 2048,
            multicast_groups: 1 << 12,
        }
    }

    setters! {
        /// Sets the number of queue pairs. The default is 1024.
        qps: u32,
        /// Sets the number of shared receive queues. The default is 1024.
        srqs: u32,
        /// Sets the number of completion queues. The default is 256.
        cqs: u32,
        /// Sets the number of memory regions. The default is 2048.
        regions: u32,
        /// Sets the number of translation entries. The default is 65536.
        translations: u32,
        /// Sets the number of multicast groups. The default is 128.
        multicast_groups: u32,
    }
}
