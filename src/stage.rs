//! The names of the steps from a PCI function to a working port.

use std::fmt;

/// One step of bring-up. Shutdown undoes them in the opposite order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Stage {
    /// Resets the card and lets it master the bus.
    Reset,
    /// Reads the firmware's version and needs (QUERY_FW).
    QueryFirmware,
    /// Lends the firmware its memory and starts it (MAP_FA, RUN_FW).
    RunFirmware,
    /// Reads the card's limits (QUERY_DEV_CAP, QUERY_PORT).
    QueryCapabilities,
    /// Lends the card its context memory (SET_ICM_SIZE, MAP_ICM_AUX, MAP_ICM).
    MapIcm,
    /// Starts the adapter (INIT_HCA).
    InitHca,
    /// Enables interrupts, creates the event queues and proves that both work.
    EventQueues,
    /// Configures the ports and lets their links train (SET_PORT, INIT_PORT).
    Ports,
}

impl Stage {
    /// Every stage, in order.
    pub const ALL: &[Self] = &[
        Self::Reset,
        Self::QueryFirmware,
        Self::RunFirmware,
        Self::QueryCapabilities,
        Self::MapIcm,
        Self::InitHca,
        Self::EventQueues,
        Self::Ports,
    ];
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Reset => "reset",
            Self::QueryFirmware => "query-firmware",
            Self::RunFirmware => "run-firmware",
            Self::QueryCapabilities => "query-capabilities",
            Self::MapIcm => "map-icm",
            Self::InitHca => "init-hca",
            Self::EventQueues => "event-queues",
            Self::Ports => "ports",
        })
    }
}
