//! Reading and setting PortInfo, by which a port gets its LID and becomes active.

use std::time::Duration;

use super::{Change, DEFAULT_GID_PREFIX, GUIDS, MAX_MTU, Port, State};
use crate::figures::Identity;
use crate::layout::Field;
use crate::layout::mad::port_info as info;
use crate::packet::FIRST_MULTICAST_LID;

// The event's mask of what changed.
pub(super) const MANAGER_LID: u32 = 1 << 0;
const GID_PREFIX: u32 = 1 << 1;
pub(super) const LID: u32 = 1 << 2;
pub(super) const CLIENT_REREGISTER: u32 = 1 << 3;
const MANAGER_SL: u32 = 1 << 4;

// Physical states.
const POLLING: u32 = 2;
const DISABLED: u32 = 3;
const LINK_UP: u32 = 5;

/// What a Set stores as it is.
const STORED: [Field; 15] = [
    info::MKEY,
    info::GID_PREFIX,
    info::LID,
    info::MANAGER_LID,
    info::MKEY_LEASE,
    info::MKEY_PROTECTION,
    info::LMC,
    info::NEIGHBOUR_MTU,
    info::MANAGER_SL,
    info::VL_HIGH_LIMIT,
    info::MKEY_VIOLATIONS,
    info::PKEY_VIOLATIONS,
    info::QKEY_VIOLATIONS,
    info::SUBNET_TIMEOUT,
    info::ERROR_THRESHOLDS,
];

pub(super) fn at_power_on(identity: &Identity) -> [u8; info::SIZE] {
    let fdr = u64::from(identity.third_generation);
    let mut bytes = [0; info::SIZE];
    for (field, value) in [
        (info::GID_PREFIX, DEFAULT_GID_PREFIX),
        (info::CAPABILITY_MASK, identity.port_capabilities.into()),
        // 1x and 4x; SDR, DDR and QDR.
        (info::WIDTHS_SUPPORTED, 3),
        (info::WIDTHS_ENABLED, 3),
        (info::WIDTH, 2),
        (info::SPEEDS_SUPPORTED, 7),
        (info::SPEEDS_ENABLED, 7),
        (info::SPEED, 4),
        (info::EXTENDED_SPEEDS_SUPPORTED, fdr),
        (info::EXTENDED_SPEEDS_ENABLED, fdr),
        (info::EXTENDED_SPEED, fdr),
        (info::DOWN_DEFAULT_STATE, POLLING.into()),
        (info::MTU_CAP, MAX_MTU.into()),
        (info::NEIGHBOUR_MTU, MAX_MTU.into()),
        // Four data VLs.
        (info::VL_CAP, 3),
        (info::OPERATIONAL_VLS, 3),
        (info::ARBITRATION_HIGH_CAP, 8),
        (info::ARBITRATION_LOW_CAP, 8),
        (info::GUID_CAP, GUIDS as u64),
        (info::RESPONSE_TIME, 16),
    ] {
        field.set(&mut bytes, value);
    }
    bytes
}

impl Port {
    pub(super) fn port_info(&self) -> [u8; info::SIZE] {
        let mut bytes = self.info;
        let physical = match (self.state, self.enabled) {
            (State::Down, false) => DISABLED,
            (State::Down, true) => POLLING,
            _ => LINK_UP,
        };
        info::STATE.set(&mut bytes, self.state as u8);
        info::PHYSICAL_STATE.set(&mut bytes, physical);
        bytes
    }

    /// Applies all of a Set, or none of it if a value is invalid.
    pub(super) fn set_port_info(&mut self, new: &[u8], now: Duration) -> Option<()> {
        let neighbour_ready = !self.paired_activation || self.neighbour >= State::Armed;
        let state = match (info::STATE.get(new), self.state) {
            (0, _) => None,
            (1, _) => Some(State::Down),
            (3, State::Init) => Some(State::Armed),
            (4, State::Armed) if neighbour_ready => Some(State::Active),
            _ => return None,
        };
        let physical = info::PHYSICAL_STATE.get32(new);
        let valid = physical <= DISABLED
            && info::LID.get(new) < FIRST_MULTICAST_LID.into()
            && (1..=info::MTU_CAP.get(&self.info)).contains(&info::NEIGHBOUR_MTU.get(new))
            && info::OPERATIONAL_VLS.get(new) <= info::VL_CAP.get(&self.info);
        if !valid {
            return None;
        }

        let announced = [
            (info::MANAGER_LID, MANAGER_LID),
            (info::GID_PREFIX, GID_PREFIX),
            (info::LID, LID),
            (info::CLIENT_REREGISTER, CLIENT_REREGISTER),
            (info::MANAGER_SL, MANAGER_SL),
        ];
        let differs = |field: Field| field.get(new) != field.get(&self.info);
        let changed = announced.iter().filter(|(field, _)| differs(*field)).map(|(_, bit)| bit).sum();
        if changed != 0 {
            self.changes.push(Change::Info(changed));
        }
        STORED.iter().for_each(|field| field.copy(new, &mut self.info));
        // In these, 0 asks for no change.
        for field in [info::OPERATIONAL_VLS, info::DOWN_DEFAULT_STATE] {
            if field.is_set(new) {
                field.copy(new, &mut self.info);
            }
        }
        for (enabled, supported) in [
            (info::WIDTHS_ENABLED, info::WIDTHS_SUPPORTED),
            (info::SPEEDS_ENABLED, info::SPEEDS_SUPPORTED),
            (info::EXTENDED_SPEEDS_ENABLED, info::EXTENDED_SPEEDS_SUPPORTED),
        ] {
            if enabled.is_set(new) {
                let allowed = enabled.get(new) & supported.get(&self.info);
                enabled.set(&mut self.info, allowed);
            }
        }

        if physical != 0 {
            self.restart(physical == POLLING, now);
        } else if state == Some(State::Down) {
            self.restart(self.enabled, now);
        } else if let Some(state) = state {
            self.state = state;
            self.changes.extend((state == State::Active).then_some(Change::Active));
        }
        Some(())
    }
}
