//! Which link address each IP address has, and when to ask.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::address::LinkAddress;

const MOST: usize = 4096;
/// After this long, a neighbour that is in use is asked again. A restarted one has another QP.
const TRUST: Duration = Duration::from_secs(30);
const BETWEEN_QUESTIONS: Duration = Duration::from_secs(1);
/// An address is no longer used once so many have gone unanswered.
const QUESTIONS: u8 = 3;

struct Neighbour {
    link: Option<LinkAddress>,
    ask_at: Instant,
    unanswered: u8,
}

#[derive(Default)]
pub(super) struct Neighbours(HashMap<IpAddr, Neighbour>);

impl Neighbours {
    /// A full table forgets the one that it has heard from least lately.
    fn entry(&mut self, address: IpAddr, now: Instant) -> &mut Neighbour {
        if self.0.len() >= MOST && !self.0.contains_key(&address) {
            let oldest =
                self.0.iter().min_by_key(|(_, neighbour)| neighbour.ask_at).map(|(&address, _)| address);
            oldest.map(|address| self.0.remove(&address));
        }
        self.0.entry(address).or_insert(Neighbour { link: None, ask_at: now, unanswered: 0 })
    }

    /// What is known of `address`, and whether to ask for it now.
    pub(super) fn look_up(&mut self, address: IpAddr, now: Instant) -> (Option<LinkAddress>, bool) {
        let neighbour = self.entry(address, now);
        let asks = now >= neighbour.ask_at;
        if asks {
            neighbour.link.take_if(|_| neighbour.unanswered >= QUESTIONS);
            (neighbour.ask_at, neighbour.unanswered) =
                (now + BETWEEN_QUESTIONS, neighbour.unanswered.saturating_add(1));
        }
        (neighbour.link, asks)
    }

    /// What is merely overheard changes an entry, but makes none.
    pub(super) fn learn(&mut self, address: IpAddr, link: LinkAddress, is_for_us: bool, now: Instant) {
        if !address.is_unspecified() && (is_for_us || self.0.contains_key(&address)) {
            *self.entry(address, now) = Neighbour { link: Some(link), ask_at: now + TRUST, unanswered: 0 };
        }
    }

    /// Has each asked again when it is next used.
    pub(super) fn doubt(&mut self, now: Instant) {
        self.0.values_mut().for_each(|neighbour| neighbour.ask_at = neighbour.ask_at.min(now));
    }
}
