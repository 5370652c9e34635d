//! Which link address each IP address has, and when to ask.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Duration;

use super::Message;

const MOST: usize = 4096;
/// After this long, a neighbour that is in use is asked again. A restarted one may have another link address.
const TRUST: Duration = Duration::from_secs(30);
const BETWEEN_QUESTIONS: Duration = Duration::from_secs(1);
/// An address is no longer used once so many have gone unanswered.
const QUESTIONS: u8 = 3;

#[derive(Debug)]
struct Neighbour<L> {
    link: Option<L>,
    ask_at: Duration,
    unanswered: u8,
}

/// The link addresses of up to 4096 hosts. Its times are on any one clock.
#[derive(Debug)]
pub struct Neighbours<L>(HashMap<IpAddr, Neighbour<L>>);

impl<L> Default for Neighbours<L> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<L: Copy> Neighbours<L> {
    /// A full table forgets the one that it has heard from least lately.
    fn entry(&mut self, address: IpAddr, now: Duration) -> &mut Neighbour<L> {
        if self.0.len() >= MOST && !self.0.contains_key(&address) {
            let oldest =
                self.0.iter().min_by_key(|(_, neighbour)| neighbour.ask_at).map(|(&address, _)| address);
            oldest.map(|address| self.0.remove(&address));
        }
        self.0.entry(address).or_insert(Neighbour { link: None, ask_at: now, unanswered: 0 })
    }

    /// What is known of `address`, and whether to ask for it now.
    pub fn look_up(&mut self, address: IpAddr, now: Duration) -> (Option<L>, bool) {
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
    pub fn learn(&mut self, message: &Message<L>, is_for_us: bool, now: Duration) {
        let (address, Some(link)) = (message.sender, message.link) else { return };
        if !address.is_unspecified() && (is_for_us || self.0.contains_key(&address)) {
            *self.entry(address, now) = Neighbour { link: Some(link), ask_at: now + TRUST, unanswered: 0 };
        }
    }

    /// Has each asked again when it is next used.
    pub fn doubt(&mut self, now: Duration) {
        self.0.values_mut().for_each(|neighbour| neighbour.ask_at = neighbour.ask_at.min(now));
    }
}
