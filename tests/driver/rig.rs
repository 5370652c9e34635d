//! A booted card with an ACTIVE port, and the steps that most tests share.

use std::os::fd::BorrowedFd;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use mlx4_vfio::model::Card;
use mlx4_vfio::*;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

pub const TIMEOUT: Duration = Duration::from_secs(30);

/// One process can open a card only once.
static REAL_CARD: Mutex<()> = Mutex::new(());

/// A stepped model, with more options if `options` is not empty.
pub fn stepped(options: &str) -> Locator {
    format!("model:clock=virtual,{options}").trim_end_matches(',').parse().unwrap()
}

/// Checks that `result` is an error whose message has `text` in it.
#[track_caller]
pub fn assert_fails<T: std::fmt::Debug>(result: Result<T, impl Into<Error>>, text: &str) {
    let message = result.map_err(Into::into).unwrap_err().to_string();
    assert!(message.contains(text), "{message:?} lacks {text:?}");
}

pub fn bytes_of(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.size()];
    region.read(0, &mut bytes).unwrap();
    bytes
}

pub fn is_readable(descriptor: BorrowedFd<'_>) -> bool {
    poll(&mut [PollFd::new(descriptor, PollFlags::POLLIN)], PollTimeout::ZERO).unwrap() == 1
}

/// A card that is shared at a socket of its own.
pub struct Owner {
    pub server: share::Server,
    pub device: Device,
    pub directory: tempfile::TempDir,
}

impl Owner {
    pub fn of(device: Device) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let server = device.share(share::Listener::bind(directory.path().join("card")).unwrap()).unwrap();
        Self { server, device, directory }
    }

    pub fn name(&self) -> String {
        format!("shared:{}", self.server.path().display())
    }

    /// Its clients must have left.
    pub fn close(self) -> Result<()> {
        let share::Status { clients, objects, pinned_bytes, .. } = self.server.status();
        assert_eq!((clients.len(), objects, pinned_bytes), (0, 0, 0), "a client has left something behind");
        drop(self.server);
        self.device.close()
    }
}

/// Declare it first, so that it is dropped last. It then requires a clean shutdown, and no broken rule.
pub struct Rig {
    pub lid: u16,
    open: Option<(Device, ProtectionDomain)>,
    /// What the driver holds for itself.
    idle: Usage,
    /// If the test is a client.
    owner: Option<Owner>,
    locator: Locator,
    _turn: Option<MutexGuard<'static, ()>>,
}

impl Rig {
    pub fn new() -> Self {
        let like_linux = std::env::var_os("MLX4_TEST_LIKE_LINUX").is_some();
        Self::with(if like_linux { OpenOptions::new().like_linux() } else { OpenOptions::new() })
    }

    pub fn with(mut options: OpenOptions) -> Self {
        let as_client = std::env::var_os("MLX4_TEST_AS_CLIENT").is_some();
        let Ok(name) = std::env::var("MLX4_TEST_DEVICE") else {
            return Self::open(stepped(""), options, None, as_client);
        };
        if let Ok(reset) = std::env::var("MLX4_TEST_RESET") {
            options = options.reset(reset.parse().unwrap());
        }
        let turn = REAL_CARD.lock().unwrap_or_else(PoisonError::into_inner);
        Self::open(name.parse().unwrap(), options, Some(turn), as_client)
    }

    pub fn model(model_options: &str) -> Self {
        Self::on(stepped(model_options), OpenOptions::new())
    }

    pub fn on(locator: Locator, options: OpenOptions) -> Self {
        Self::open(locator, options, None, false)
    }

    fn open(
        locator: Locator,
        options: OpenOptions,
        turn: Option<MutexGuard<'static, ()>>,
        as_client: bool,
    ) -> Self {
        let mut device = options.open(&locator).unwrap();
        let port = device.port(1).unwrap();
        let lid =
            port.activate(1, TIMEOUT).or_else(|_| port.wait_for(PortState::Active, TIMEOUT)).unwrap().lid;
        drop(port);
        let mut owner = None;
        if as_client {
            device = options.open(&owner.insert(Owner::of(device)).name().parse().unwrap()).unwrap();
        }
        let pd = device.protection_domain().unwrap();
        Self { lid, idle: device.usage(), open: Some((device, pd)), owner, locator, _turn: turn }
    }

    pub fn device(&self) -> &Device {
        &self.open.as_ref().unwrap().0
    }

    pub fn pd(&self) -> &ProtectionDomain {
        &self.open.as_ref().unwrap().1
    }

    pub fn card(&self) -> &Card {
        self.locator.model().unwrap()
    }

    pub fn cq(&self, capacity: u32) -> CompletionQueue {
        self.device().completion_queue(capacity).unwrap()
    }

    pub fn domain(&self) -> XrcDomain {
        self.device().xrc_domain().unwrap()
    }

    pub fn region(&self, len: usize) -> Region {
        Region::new(self.pd(), len).unwrap()
    }

    /// An XRC SRQ with a receive of no bytes posted for each of `tokens`.
    pub fn srq(&self, domain: &XrcDomain, cq: &CompletionQueue, tokens: std::ops::Range<u64>) -> Srq {
        let mut srq = domain.srq(self.pd(), cq, SrqConfig::new((tokens.end - tokens.start) as u32)).unwrap();
        tokens.for_each(|token| srq.post(token, &[]).unwrap());
        srq
    }

    pub fn to(&self, qp: &impl QueuePair) -> QpAttributes {
        QpAttributes::to(self.lid, qp.number())
    }

    pub fn connect(&self, one: &mut impl QueuePair, other: &mut impl QueuePair) {
        one.connect(&self.to(other)).unwrap();
        other.connect(&self.to(one)).unwrap();
    }

    /// A connection into `domain`, whose sends complete on a CQ of their own.
    pub fn link(&self, domain: &XrcDomain, config: SendQueueConfig) -> Link<'_> {
        let mut link = self.unconnected_link(domain, config);
        self.connect(&mut link.target, &mut link.initiator);
        link
    }

    pub fn unconnected_link(&self, domain: &XrcDomain, config: SendQueueConfig) -> Link<'_> {
        let cq = self.cq(255);
        let initiator = XrcInitiator::new(self.pd(), &cq, config).unwrap();
        Link { rig: self, cq, initiator, target: XrcTarget::new(domain).unwrap() }
    }

    #[track_caller]
    pub fn wait<T>(&self, mut probe: impl FnMut() -> Option<T>) -> T {
        let start = self.device().now();
        loop {
            let waited = self.device().now() - start;
            match probe() {
                Some(value) => return value,
                None => assert!(waited < TIMEOUT, "nothing came"),
            }
            self.device().sleep(waited / 8 + Duration::from_micros(5));
        }
    }

    #[track_caller]
    pub fn next(&self, cq: &mut CompletionQueue) -> Completion {
        self.wait(|| cq.poll().unwrap())
    }

    /// Gives the card ample time for what it has been asked.
    pub fn settle(&self) {
        self.device().sleep(Duration::from_millis(50));
    }

    /// All that is there once the card has settled, which must have succeeded, by token.
    #[track_caller]
    pub fn tokens(&self, cq: &mut CompletionQueue) -> Vec<u64> {
        self.settle();
        std::iter::from_fn(|| cq.poll().unwrap())
            .inspect(|c| c.status().unwrap())
            .map(|c| c.token())
            .collect()
    }

    #[track_caller]
    pub fn assert_empty(&self, cq: &mut CompletionQueue) {
        assert_eq!(self.tokens(cq), [0; 0]);
    }

    #[track_caller]
    pub fn expect_event(&self, event: Event) {
        self.wait(|| std::iter::from_fn(|| self.device().next_event()).find(|&seen| seen == event));
    }

    /// Whether the CQ's descriptor is readable once the card has settled.
    pub fn has_fired(&self, cq: &mut CompletionQueue) -> bool {
        self.settle();
        if self.locator.model().is_some() {
            // This does the interrupt thread's work, which a virtual clock does not wait for.
            self.device().next_event();
        }
        is_readable(cq.descriptor().unwrap())
    }

    /// Closes the device, for a test that expects that to fail.
    pub fn close(&mut self) -> Result<()> {
        self.open.take().map_or(Ok(()), |(device, pd)| {
            drop(pd);
            device.close().and(self.owner.take().map_or(Ok(()), Owner::close))
        })
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        let violations = || self.locator.model().map(Card::violations).unwrap_or_default();
        if std::thread::panicking() {
            return violations().iter().for_each(|violation| eprintln!("the model reports: {violation}"));
        }
        if let Some((device, _)) = &self.open {
            let numbers = |Usage { qps, srqs, cqs, regions, .. }| [qps, srqs, cqs, regions];
            assert_eq!(numbers(device.usage()), numbers(self.idle), "numbers have leaked");
        }
        self.close().unwrap();
        if let Some(card) = self.locator.model() {
            assert!(card.violations().is_empty(), "{:#?}", card.violations());
            assert_eq!(card.census().dma_bytes, 0);
        }
    }
}

pub struct Link<'a> {
    rig: &'a Rig,
    pub cq: CompletionQueue,
    pub initiator: XrcInitiator,
    pub target: XrcTarget,
}

impl Link<'_> {
    /// Posts a signaled request, and waits for it.
    #[track_caller]
    pub fn run(&mut self, srqn: Srqn, request: SendRequest<'_>) -> Result<(), Syndrome> {
        self.initiator.post(srqn, request).unwrap();
        self.rig.next(&mut self.cq).status().map_err(|error| error.syndrome)
    }

    /// Delivers one message, which must succeed.
    #[track_caller]
    pub fn send(&mut self, srqn: Srqn, bytes: &[u8]) {
        self.run(srqn, SendRequest::inline(0, bytes)).unwrap();
    }
}
