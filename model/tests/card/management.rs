//! QP0, and the agent that serves it while firmware has it.

use mlx4_model::Card;
use mlx4_model::layout::context::qpc;
use mlx4_model::layout::mad::{lrh, node_info, smp, ud_header};
use mlx4_model::layout::wqe::{mlx, opcode, service};

use crate::host::{Host, build};
use crate::queues::Queue;

#[test]
fn firmware_answers_a_directed_route_until_the_driver_takes_qp0() {
    let (near, far) = Card::pair(&"clock=virtual".parse().unwrap());
    let (mut host, mut far) = (Host::on(near), Host::on(far));
    for host in [&mut host, &mut far] {
        host.open();
        host.start_ports();
    }
    let (mut cq, region) = (host.cq(&[]), host.region(0x1000, &[]));
    let mut qp0 = Queue { number: 0x80, ..host.qp_buffer() };
    host.ok("CONF_SPECIAL_QP", qp0.number, &[]);
    host.bring_up(&qp0, &cq, &[(qpc::SERVICE, service::MLX.into()), (qpc::MTU, 5)]);

    let permissive = [(lrh::DESTINATION_LID, 0xffff), (lrh::SOURCE_LID, 0xffff)];
    let route = build(
        lrh::SIZE,
        &[&permissive[..], &[(lrh::VL, 15), (lrh::NEXT_HEADER, 2), (lrh::LENGTH, 72)]].concat(),
    );
    let get = [(smp::BASE_VERSION, 1), (smp::CLASS, 0x81), (smp::CLASS_VERSION, 1), (smp::METHOD, 1)];
    let one_hop = [(smp::ATTRIBUTE, 0x11), (smp::HOP_POINTER, 1), (smp::HOP_COUNT, 1)];
    let transport = build(ud_header::SIZE, &[(ud_header::OPCODE, 0x64)]);
    host.write(region.start, &[route, transport, build(smp::SIZE, &[&get[..], &one_hop].concat())].concat());
    let mut ask = |host: &mut Host| {
        host.post_receive(&mut qp0, &region.entry(0x800, 296));
        let flags = [(mlx::VL15, 1), (mlx::KEEP_SOURCE_LID, 1), (mlx::REMOTE_LID, 0xffff)];
        host.send(&mut qp0, opcode::SEND, &flags, &region.entry(0, 288));
        host.outcomes(&mut cq)
    };

    assert_eq!(ask(&mut host), [(true, 0), (false, 0)]);
    let response = host.read(region.start + 0x800 + 40, smp::SIZE);
    assert_eq!([smp::METHOD, smp::RETURNING, smp::STATUS].map(|field| field.get(&response)), [0x81, 1, 0]);
    assert_eq!(smp::RETURN_PATH.bytes(&response)[1], 1);
    let own = far.ok("MAD_IFC", 1, &build(smp::SIZE, &[&get[..], &one_hop].concat()));
    assert_eq!(smp::DATA.bytes(&response), smp::DATA.bytes(&own));
    assert_eq!(node_info::DEVICE_ID.get(smp::DATA.bytes(&response)), 0x1007);

    far.ok("CONF_SPECIAL_QP", 0x80, &[]);
    assert_eq!(ask(&mut host), [(true, 0)]);
}
