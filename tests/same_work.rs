//! Uses each verb once. `verbs/same_work.c` takes the same steps through rdma-core, and the guest's
//! `same-as-linux` scenario compares what the card saw of the two. Keep them in step.
#![cfg(feature = "model")]

use std::time::Duration;

use mlx4_vfio::*;

const DEPTH: u32 = 16;
const QKEY: u32 = 0x1111;
const IMMEDIATE: u32 = 0x1122_3344;
const RECEIVED: usize = 1024;
const FAR: usize = 2048;
const GROUP: Gid = Gid([0xff, 0x12, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1]);
const GROUP_LID: u16 = 0xc001;
const TIMEOUT: Duration = Duration::from_secs(60);

struct Work {
    device: Device,
    pd: ProtectionDomain,
    cq: CompletionQueue,
    region: Region,
    lid: u16,
}

type Post<'a> = &'a mut dyn FnMut(SendRequest<'_>) -> Result<(), PostError>;

fn sends() -> SendQueueConfig {
    SendQueueConfig::new(DEPTH).max_buffers(2).max_inline(60)
}

fn route(gid: Gid) -> GlobalRoute {
    let mut route = GlobalRoute::to(gid);
    route.hop_limit = 2;
    route
}

impl Work {
    fn path(&self, peer: Qpn, remote_access: RemoteAccess, gid: Option<Gid>) -> QpAttributes {
        let mut path = QpAttributes::to(self.lid, peer);
        (path.service_level, path.send_psn, path.receive_psn, path.qkey) = (1, 0x123, 0x123, QKEY);
        (path.reads_outstanding, path.reads_served) = (4, 4);
        (path.remote_access, path.global_route) = (remote_access, gid.map(route));
        path
    }

    fn connect(
        &self,
        near: &mut impl QueuePair,
        far: &mut impl QueuePair,
        access: RemoteAccess,
        gid: Option<Gid>,
    ) -> Result<()> {
        near.connect(&self.path(far.number(), access, gid))?;
        far.connect(&self.path(near.number(), access, gid))
    }

    fn own_receives(&self) -> Receives<'_> {
        Receives::own(&self.cq, ReceiveQueueConfig::new(DEPTH).max_buffers(2))
    }

    fn buffer(&self) -> [Destination; 1] {
        [self.region.destination(RECEIVED, 256).unwrap()]
    }

    fn bytes<const N: usize>(&self, offset: usize) -> [u8; N] {
        let mut bytes = [0; N];
        self.region.read(offset, &mut bytes).unwrap();
        bytes
    }

    fn until(&mut self, mut done: impl FnMut(&mut Work) -> bool) {
        let end = self.device.now() + TIMEOUT;
        while !done(self) {
            assert!(self.device.now() < end, "nothing came");
            self.device.sleep(Duration::from_micros(100));
        }
    }

    fn await_completions(&mut self, count: usize) {
        for _ in 0..count {
            self.until(|work| work.cq.poll().unwrap().inspect(|done| done.status().unwrap()).is_some());
        }
    }

    fn await_event(&mut self, wanted: impl Fn(Event) -> bool) {
        self.until(|work| work.device.next_event().is_some_and(&wanted));
    }

    fn one_send(&self, post: Post<'_>, inline: bool) -> Result<()> {
        let halves = [self.region.source(0, 32)?, self.region.source(32, 32)?];
        let request = match inline {
            true => SendRequest::inline(0, &[0x5a; 60]).immediate(IMMEDIATE).solicited(true),
            false => SendRequest::gather(0, &halves),
        };
        Ok(post(request.signaled(true))?)
    }

    fn one_write(&self, post: Post<'_>, immediate: bool) -> Result<()> {
        let data = [self.region.source(0, 64)?];
        let write = SendRequest::gather(0, &data).write_to(self.region.remote().offset(FAR as u64));
        Ok(post(if immediate { write.immediate(IMMEDIATE) } else { write }.signaled(true))?)
    }

    /// Leaves 7 completions of its last 4 requests. The inline send waits for an idle queue, as in the C program.
    fn sends_and_writes(&mut self, post: Post<'_>) -> Result<()> {
        self.one_write(post, false)?;
        self.await_completions(1);
        self.one_send(post, true)?;
        self.one_send(post, false)?;
        self.one_write(post, false)?;
        self.one_write(post, true)
    }

    fn reads_and_atomics(&mut self, post: Post<'_>) -> Result<()> {
        let (word, old) = (self.region.remote().offset(FAR as u64), self.region.destination(0, 8)?);
        self.region.write(FAR, &1_u64.to_ne_bytes())?;
        post(SendRequest::read(0, word, &[self.region.destination(0, 64)?]).fenced(true).signaled(true))?;
        post(SendRequest::compare_swap(0, word, 1, 2, old).signaled(true))?;
        post(SendRequest::fetch_add(0, word, 3, old).signaled(true))?;
        self.await_completions(3);
        assert_eq!([0, FAR].map(|offset| u64::from_ne_bytes(self.bytes(offset))), [2, 5]);
        Ok(())
    }

    fn reliable(&mut self) -> Result<()> {
        let mut near = RcQp::new(&self.pd, &self.cq, self.own_receives(), sends())?;
        let mut far = RcQp::new(&self.pd, &self.cq, self.own_receives(), sends())?;
        self.connect(&mut near, &mut far, RemoteAccess::all(), None)?;
        (0..3).try_for_each(|_| far.post_receive(0, &self.buffer()))?;
        self.sends_and_writes(&mut |request| near.post(request))?;
        self.cq.resize(255)?;
        self.await_completions(7);
        self.reads_and_atomics(&mut |request| near.post(request))?;
        let path = self.path(far.number(), RemoteAccess::all(), None);
        near.modify(QpState::Drained, &path)?;
        self.await_event(|event| matches!(event, Event::SendQueueDrained { .. }));
        near.modify(QpState::ReadyToSend, &path)?;
        near.flush()
    }

    fn unreliable(&mut self) -> Result<()> {
        let mut near = UcQp::new(&self.pd, &self.cq, self.own_receives(), sends())?;
        let mut far = UcQp::new(&self.pd, &self.cq, self.own_receives(), sends())?;
        self.connect(&mut near, &mut far, RemoteAccess::WRITE, Some(self.device.port(1)?.gid(0)?))?;
        (0..3).try_for_each(|_| far.post_receive(0, &self.buffer()))?;
        self.sends_and_writes(&mut |request| near.post(request))?;
        self.cq.resize(127)?;
        self.await_completions(7);
        Ok(())
    }

    fn through_srq(&mut self, srq: &mut Srq, post: Post<'_>) -> Result<()> {
        (0..3).try_for_each(|_| srq.post(0, &self.buffer()))?;
        srq.handle().arm_limit(2)?;
        self.sends_and_writes(post)?;
        self.await_completions(7);
        self.await_event(|event| matches!(event, Event::SrqLimit { .. }));
        assert_eq!(srq.handle().query()?.limit, 0);
        self.reads_and_atomics(post)
    }

    fn shared(&mut self) -> Result<()> {
        let mut srq = Srq::new(&self.pd, &self.cq, SrqConfig::new(15))?;
        let mut near = RcQp::new(&self.pd, &self.cq, self.own_receives(), sends())?;
        let mut far = RcQp::new(&self.pd, &self.cq, &srq, sends())?;
        self.connect(&mut near, &mut far, RemoteAccess::all(), None)?;
        self.through_srq(&mut srq, &mut |request| near.post(request))
    }

    fn extended(&mut self) -> Result<()> {
        let domain = self.device.xrc_domain()?;
        let mut srq = domain.srq(&self.pd, &self.cq, SrqConfig::new(15))?;
        let (mut near, mut far) = (XrcInitiator::new(&self.pd, &self.cq, sends())?, XrcTarget::new(&domain)?);
        near.connect(&self.path(far.number(), RemoteAccess::empty(), None))?;
        far.connect(&self.path(near.number(), RemoteAccess::all(), None))?;
        let srqn = srq.number();
        self.through_srq(&mut srq, &mut |request| near.post(srqn, request))
    }

    fn datagrams(&mut self) -> Result<()> {
        let mut qp = UdQp::new(&self.pd, &self.cq, self.own_receives(), sends())?;
        let own = AddressHandle::new(&self.pd, AddressConfig::to(self.lid).service_level(1))?;
        let all = AddressHandle::new(
            &self.pd,
            AddressConfig::to(GROUP_LID).service_level(1).global_route(route(GROUP)),
        )?;
        let qpn = qp.number();
        qp.connect(&self.path(qpn, RemoteAccess::empty(), None))?;
        qp.attach(GROUP)?;
        (0..2).try_for_each(|_| qp.post_receive(0, &self.buffer()))?;
        self.one_send(&mut |request| qp.post(own.qp(qpn, QKEY), request), true)?;
        self.one_send(&mut |request| qp.post(all.qp(Qpn::MULTICAST, QKEY), request), false)?;
        self.await_completions(4);
        assert_eq!((self.bytes(RECEIVED + 24), self.bytes::<64>(RECEIVED + 40)), (GROUP.0, self.bytes(0)));
        qp.detach(GROUP)
    }

    /// Linux's side of this is NVMe over RDMA.
    fn fast_registration(&mut self) -> Result<()> {
        let mut qp = RcQp::new(&self.pd, &self.cq, self.own_receives(), sends().fast_registration(true))?;
        qp.connect(&self.path(qp.number(), RemoteAccess::all(), None))?;
        let access = RemoteAccess::READ | RemoteAccess::WRITE;
        let mut fast = FastRegion::new(&self.pd, 511)?;
        qp.register(0, &mut fast, self.region.piece(0, 4096, access))?;
        self.await_completions(1);
        qp.invalidate(0, &mut fast)?;
        self.await_completions(1);
        let remote = qp.register(0, &mut fast, self.region.piece(0, 4096, access))?;
        qp.post_receive(0, &self.buffer())?;
        qp.post(SendRequest::gather(0, &[self.region.source(0, 16)?]).invalidate(remote.key).signaled(true))?;
        self.await_completions(3);
        Ok(())
    }
}

#[test]
fn each_verb_works_once() -> Result<()> {
    let name = std::env::var("MLX4_TEST_DEVICE").unwrap_or("model:clock=virtual,manager=on".into());
    let locator: Locator = name.parse()?;
    let like_linux = std::env::var_os("MLX4_TEST_LIKE_LINUX").is_some();
    let device =
        if like_linux { OpenOptions::new().like_linux() } else { OpenOptions::new() }.open(&locator)?;
    let port = device.port(1)?;
    let lid =
        port.wait_for(PortState::Active, Duration::from_secs(15)).or_else(|_| port.activate(1, TIMEOUT))?.lid;
    let (pd, mut cq) = (device.protection_domain()?, device.completion_queue(127)?);
    let region = Region::with_access(&pd, 4096, RemoteAccess::all())?;
    cq.moderate(4, Duration::from_micros(100))?;
    region.write(0, &[0x5a; 128])?;

    let mut work = Work { device, pd, cq, region, lid };
    work.reliable()?;
    work.unreliable()?;
    work.shared()?;
    work.extended()?;
    work.datagrams()?;
    work.fast_registration()?;
    drop((work, port));
    assert_eq!(locator.model().map(model::Card::violations).unwrap_or_default(), []);
    Ok(())
}
