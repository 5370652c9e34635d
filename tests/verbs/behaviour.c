/*
 * Usage: behaviour DEVICE [ours]
 * What programs can tell of libmlx4. It passes on Linux's driver, which shows that it expects the right things.
 * With `ours`, it also makes mistakes that would crash there.
 */
#include "common.h"
#include <poll.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/wait.h>

#define FAILS(object, error) (errno = 0, CHECK(!(object) && errno == (error)))
#define WRITABLE (IBV_ACCESS_LOCAL_WRITE | REMOTE)

static const char *name;
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_mr *mr;
static _Alignas(4096) char memory[8192];

static struct ibv_qp *looped(struct ibv_cq *recv_cq, struct ibv_srq *srq)
{
	struct ibv_qp_init_attr init = { NULL, cq, recv_cq, srq, { 4, 4, 3, 2, 64 }, IBV_QPT_RC, .sq_sig_all = 1 };
	struct ibv_qp *qp = ibv_create_qp(pd, &init);

	CHECK(qp);
	bring_up(qp, qp, NULL);
	return qp;
}

static enum ibv_wc_status run(struct ibv_qp *qp, struct ibv_send_wr wr)
{
	struct ibv_send_wr *bad;

	CHECK(!ibv_post_send(qp, &wr, &bad));
	return next(cq).status;
}

/* An RDMA write of 8 bytes, between QPs of its own. */
static enum ibv_wc_status copy(uint64_t from, struct ibv_mr *source, uint64_t to, uint32_t rkey)
{
	struct ibv_qp_init_attr init = { NULL, cq, cq, NULL, { 1, 1, 1, 1, 0 }, IBV_QPT_RC, .sq_sig_all = 1 };
	struct ibv_qp *qp = ibv_create_qp(pd, &init), *peer = ibv_create_qp(pd, &init);
	struct ibv_sge sge = { from, 8, source->lkey };

	CHECK(qp && peer);
	bring_up(qp, peer, NULL);
	bring_up(peer, qp, NULL);
	enum ibv_wc_status status = run(qp, (struct ibv_send_wr){ .sg_list = &sge, .num_sge = 1, .wr.rdma = { to, rkey } });

	CHECK(!ibv_destroy_qp(qp) && !ibv_destroy_qp(peer));
	return status;
}

static int post_to_srq(struct ibv_srq *srq, uint64_t wr_id)
{
	struct ibv_sge sge = { (uintptr_t)memory + 4096, 64, mr->lkey };
	struct ibv_recv_wr wr = { wr_id, NULL, &sge, 1 }, *bad;

	return ibv_post_srq_recv(srq, &wr, &bad);
}

static void sizes_and_chains(void)
{
	struct ibv_qp_init_attr init = { NULL, cq, cq, NULL, { 100, 3, 3, 3, 0 }, IBV_QPT_RC };
	struct ibv_srq_init_attr shared = { .attr = { 100, 2 } };
	struct ibv_qp *qp = ibv_create_qp(pd, &init);
	struct ibv_srq *srq = ibv_create_srq(pd, &shared);
	struct ibv_sge sges[7] = { { (uintptr_t)"gath", 4 }, { 0, 0 }, { (uintptr_t)"ered", 5 } }, buffer = { (uintptr_t)memory, 200, mr->lkey };
	struct ibv_recv_wr receives[5], *bad_receive = NULL;

	CHECK(qp && srq && cq->cqe == 127 && shared.attr.max_wr == 127);
	CHECK(!memcmp(&init.cap, &(struct ibv_qp_cap){ 111, 4, 6, 4, 88 }, sizeof(init.cap)));
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = 1 };

	CHECK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PORT) == EINVAL);
	CHECK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS | IBV_QP_QKEY) == EINVAL);
	for (int i = 0; i < 5; i++)
		receives[i] = (struct ibv_recv_wr){ i, i < 4 ? &receives[i + 1] : NULL, &buffer, 1 };
	CHECK(ibv_post_recv(qp, receives, &bad_receive) == ENOMEM && bad_receive == &receives[4]);
	bring_up(qp, qp, NULL);
	CHECK(!ibv_query_qp(qp, &attr, IBV_QP_STATE, &init) && qp->state == IBV_QPS_RTS && attr.ah_attr.dlid == port.lid && attr.max_rd_atomic == 4);

	/* Only the first of these is good, and it is unsignalled. */
	struct ibv_send_wr second = { 2, NULL, sges, 7, IBV_WR_SEND }, *bad = NULL;
	struct ibv_send_wr first = { 1, &second, sges, 3, IBV_WR_SEND_WITH_IMM, IBV_SEND_INLINE, { htonl(7) } };

	CHECK(ibv_post_send(qp, &first, &bad) == ENOMEM && bad == &second);
	struct ibv_wc wc = next(cq);

	CHECK(wc.wr_id == 0 && wc.byte_len == 9 && wc.wc_flags & IBV_WC_WITH_IMM && wc.imm_data == htonl(7) && !strcmp(memory, "gathered"));
	second = (struct ibv_send_wr){ 2, NULL, &buffer, 1, IBV_WR_SEND, IBV_SEND_INLINE };
	CHECK(ibv_post_send(qp, &second, &bad) == ENOMEM);
	second.opcode = 99;
	CHECK(ibv_post_send(qp, &second, &bad) == EINVAL);

	CHECK(ibv_destroy_cq(cq) == EBUSY && ibv_dealloc_pd(pd) == EBUSY);
	CHECK(!ibv_destroy_qp(qp) && !ibv_destroy_srq(srq) && !ibv_poll_cq(cq, 1, &wc));
	init.cap.max_send_wr = shared.attr.max_wr = -1;
	FAILS(ibv_create_qp(pd, &init), EINVAL);
	CHECK(!ibv_create_srq(pd, &shared));
	FAILS(ibv_create_cq(context, 1 << 30, NULL, NULL, 0), EINVAL);
}

static void regions(void)
{
	enum { LARGE = 5 << 20 };
	static const char constant[8] = "rodata";
	char stack[8] = "", *heap = calloc(1, LARGE), *last = heap + LARGE - 8;
	int file = fileno(tmpfile());

	CHECK(!ftruncate(file, 4096));
	char *mapped = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
	struct ibv_mr *read_only = ibv_reg_mr(pd, (void *)constant, 8, 0), *on_stack = ibv_reg_mr(pd, stack, 8, WRITABLE);
	struct ibv_mr *large = ibv_reg_mr(pd, heap + 4097, LARGE - 4097, WRITABLE), *overlap = ibv_reg_mr(pd, last, 8, 0);
	/* Linux chooses the page size by the real address, so the other must agree with it in the low 31 bits. */
	uint64_t iova = (uintptr_t)mapped & 0x7fffffff;
	struct ibv_mr *of_file = ibv_reg_mr_iova(pd, mapped, 4096, iova, WRITABLE);

	CHECK(read_only && on_stack && large && overlap && of_file);
	CHECK(!copy((uintptr_t)constant, read_only, (uintptr_t)stack, on_stack->rkey));
	CHECK(!copy((uintptr_t)stack, on_stack, (uintptr_t)last, large->rkey));
	CHECK(!copy((uintptr_t)last, overlap, iova + 16, of_file->rkey));
	CHECK(pread(file, stack, 8, 16) == 8 && !strcmp(stack, "rodata") && !strcmp(last, "rodata"));
	CHECK(copy((uintptr_t)stack, on_stack, (uintptr_t)last, overlap->rkey) == IBV_WC_REM_ACCESS_ERR);

	uint32_t key = large->rkey;

	CHECK(!ibv_rereg_mr(large, IBV_REREG_MR_CHANGE_TRANSLATION | IBV_REREG_MR_CHANGE_ACCESS, NULL, heap, 8, WRITABLE));
	CHECK(large->rkey == key && !copy((uintptr_t)stack, on_stack, (uintptr_t)heap, key) && !strcmp(heap, "rodata"));
	CHECK(copy((uintptr_t)stack, on_stack, (uintptr_t)last, key) == IBV_WC_REM_ACCESS_ERR);

	CHECK(!ibv_dereg_mr(read_only) && !ibv_dereg_mr(on_stack) && !ibv_dereg_mr(large) && !ibv_dereg_mr(overlap) && !ibv_dereg_mr(of_file));
	FAILS(ibv_reg_mr(pd, (void *)constant, 8, IBV_ACCESS_LOCAL_WRITE), EFAULT);
	FAILS(ibv_reg_mr(pd, stack, 8, IBV_ACCESS_REMOTE_WRITE), EINVAL);
	FAILS(ibv_reg_mr(pd, stack, SIZE_MAX, 0), EINVAL);
	CHECK(!mprotect(mapped, 4096, PROT_NONE));
	FAILS(ibv_reg_mr(pd, mapped, 8, 0), EFAULT);
	free(heap);
}

static void an_srq_with_two_cqs(void)
{
	struct ibv_srq_init_attr init = { .attr = { 3, 1 } };
	struct ibv_srq *srq = ibv_create_srq(pd, &init);
	struct ibv_cq *cqs[2];
	struct ibv_qp *qps[2];
	struct ibv_wc wc;

	for (int i = 0; i < 2; i++) {
		CHECK(srq && (cqs[i] = ibv_create_cq(context, 8, NULL, NULL, 0)));
		qps[i] = looped(cqs[i], srq);
	}
	for (int i = 0; i < 3; i++)
		CHECK(!post_to_srq(srq, i));
	for (int i = 0; i < 3; i++)
		CHECK(!run(qps[i % 2], (struct ibv_send_wr){ .opcode = IBV_WR_SEND }));
	CHECK(post_to_srq(srq, 3) && ibv_destroy_srq(srq) == EBUSY);
	/* Its two receives go with it, and their slots are free at once. */
	CHECK(!ibv_destroy_qp(qps[0]) && !post_to_srq(srq, 3) && !post_to_srq(srq, 4) && post_to_srq(srq, 5));
	wc = next(cqs[1]);
	CHECK(wc.wr_id == 1 && wc.qp_num == qps[1]->qp_num && !ibv_poll_cq(cqs[0], 1, &wc));
	CHECK(!ibv_destroy_qp(qps[1]) && !ibv_destroy_srq(srq) && !ibv_destroy_cq(cqs[0]) && !ibv_destroy_cq(cqs[1]));
}

/* Receives of one buffer and of two, alone and in a chain that does not fit. */
static void chains_of_an_srq(uint32_t max_sge)
{
	struct ibv_srq_init_attr init = { .attr = { 3, max_sge } };
	struct ibv_srq *srq = ibv_create_srq(pd, &init);
	struct ibv_cq *received = ibv_create_cq(context, 8, NULL, NULL, 0);
	struct ibv_sge sges[2] = { { (uintptr_t)memory, 8, mr->lkey }, { (uintptr_t)memory + 8, 8, mr->lkey } };
	struct ibv_recv_wr chain[3] = { { 1, &chain[1], sges, 1 }, { 2, &chain[2], sges, max_sge }, { 3, NULL, sges, 1 } }, *bad = NULL;

	CHECK(srq && received && !post_to_srq(srq, 0));
	CHECK(ibv_post_srq_recv(srq, chain, &bad) && bad == &chain[2]);
	bad = NULL;
	CHECK(ibv_post_srq_recv(srq, &chain[2], &bad) && bad == &chain[2]);
	struct ibv_qp *qp = looped(received, srq);

	for (uint64_t i = 0; i < 3; i++) {
		struct ibv_sge sge = { (uintptr_t)"sixteen bytes ..", i == 2 ? 8 * max_sge : 8 };

		CHECK(!run(qp, (struct ibv_send_wr){ .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_INLINE }));
		struct ibv_wc wc = next(received);

		CHECK(!wc.status && wc.wr_id == i && !memcmp(i ? memory : memory + 4096, "sixteen bytes ..", sge.length));
	}
	CHECK(!ibv_destroy_qp(qp) && !ibv_destroy_srq(srq) && !ibv_destroy_cq(received));
}

static int becomes_readable(int fd)
{
	return poll(&(struct pollfd){ fd, POLLIN }, 1, 1000 * PATIENCE) == 1;
}

static void channels_and_timestamps(void)
{
	struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
	struct ibv_cq_init_attr_ex init = { 8, &init, channel, .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_BYTE_LEN };
	struct ibv_cq_ex *stamped = ibv_create_cq_ex(context, &init);
	struct ibv_values_ex before = { IBV_VALUES_MASK_RAW_CLOCK }, after = before;
	struct ibv_recv_wr receive = { .wr_id = 9 }, *bad;
	struct ibv_cq *plain = ibv_cq_ex_to_cq(stamped), *fired;
	void *cq_context;

	CHECK(channel && stamped && !fcntl(channel->fd, F_SETFL, O_NONBLOCK));
	struct ibv_qp *qp = looped(plain, NULL);
	int has_clock = !ibv_query_rt_values_ex(context, &before);

	CHECK(!ibv_post_recv(qp, &receive, &bad) && !ibv_req_notify_cq(plain, 0));
	CHECK(ibv_get_cq_event(channel, &fired, &cq_context) == -1 && errno == EAGAIN);
	CHECK(!run(qp, (struct ibv_send_wr){ .opcode = IBV_WR_SEND }) && becomes_readable(channel->fd));
	/* Arming again must not swallow the event. */
	CHECK(!ibv_req_notify_cq(plain, 0) && !ibv_get_cq_event(channel, &fired, &cq_context) && fired == plain && cq_context == &init);
	ibv_ack_cq_events(plain, 1);

	CHECK(!ibv_start_poll(stamped, &(struct ibv_poll_cq_attr){}) && stamped->wr_id == 9 && ibv_wc_read_opcode(stamped) == IBV_WC_RECV);
	long ticks = ibv_wc_read_completion_ts(stamped);

	CHECK(ibv_next_poll(stamped) == ENOENT);
	ibv_end_poll(stamped);
	/* A timestamp whose low 16 bits are zero is read as 65536 later. */
	CHECK(!has_clock || (!ibv_query_rt_values_ex(context, &after) && before.raw_clock.tv_nsec <= ticks && ticks <= after.raw_clock.tv_nsec + 65536));
	CHECK(!ibv_destroy_qp(qp) && ibv_destroy_comp_channel(channel) == EBUSY);
	CHECK(!ibv_destroy_cq(plain) && !ibv_destroy_comp_channel(channel));
}

static void *sleeper(void *channel)
{
	struct ibv_async_event event;
	struct ibv_cq *fired;
	void *cq_context;

	while (!(channel ? ibv_get_cq_event(channel, &fired, &cq_context) : ibv_get_async_event(context, &event)))
		CHECK(!channel && event.event_type >= IBV_EVENT_PORT_ACTIVE);
	return NULL;
}

static void a_waiting_thread_is_cancelled(void)
{
	struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
	pthread_t thread;
	void *outcome;

	for (int i = 0; i < 2; i++) {
		CHECK(channel && !pthread_create(&thread, NULL, sleeper, i ? channel : NULL));
		CHECK(!pthread_cancel(thread) && !pthread_join(thread, &outcome) && outcome == PTHREAD_CANCELED);
	}
	CHECK(!ibv_destroy_comp_channel(channel));
}

static struct ibv_xrcd *open_domain(struct ibv_context *of, int file, int flags)
{
	return ibv_open_xrcd(of, &(struct ibv_xrcd_init_attr){ IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, file, flags });
}

/* A second context holds the target of the first, whose creator then lets go. */
static void a_shared_target(void)
{
	struct ibv_context *other = open_device(name);
	int file = fileno(tmpfile());
	uint32_t srqn;

	FAILS(open_domain(context, file, 0), EAGAIN);
	struct ibv_xrcd *xrcd = open_domain(context, file, O_CREAT | O_EXCL), *same = open_domain(other, file, 0);

	CHECK(xrcd && same);
	FAILS(open_domain(other, file, O_CREAT | O_EXCL), EINVAL);
	struct ibv_srq_init_attr_ex shared = { .attr = { 3, 1 }, .comp_mask = 15, IBV_SRQT_XRC, pd, xrcd, cq };
	struct ibv_qp_init_attr_ex receiving = { .qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .pd = pd, .xrcd = xrcd };
	struct ibv_qp_init_attr sending = { .send_cq = cq, .cap = { 4, 0, 1 }, .qp_type = IBV_QPT_XRC_SEND };
	struct ibv_srq *srq = ibv_create_srq_ex(context, &shared);
	struct ibv_qp *target = ibv_create_qp_ex(context, &receiving), *initiator = ibv_create_qp(pd, &sending);

	CHECK(srq && target && target->pd == pd && initiator && !ibv_get_srq_num(srq, &srqn) && !post_to_srq(srq, 5));
	struct ibv_qp_open_attr wanted = { 0b1011, target->qp_num, same, NULL, IBV_QPT_XRC_RECV };
	struct ibv_qp *opened = ibv_open_qp(other, &wanted);
	struct ibv_send_wr wr = { .opcode = IBV_WR_SEND, .qp_type.xrc.remote_srqn = srqn }, *bad;

	CHECK(opened && opened->qp_num == target->qp_num);
	bring_up(target, initiator, NULL);
	bring_up(initiator, target, NULL);
	CHECK(!ibv_destroy_qp(target) && !ibv_post_send(initiator, &wr, &bad) && next(cq).wr_id == 5);
	CHECK(!ibv_destroy_qp(opened) && !ibv_destroy_qp(initiator) && !ibv_destroy_srq(srq));
	FAILS(ibv_open_qp(other, &wanted), EINVAL);
	CHECK(!ibv_close_xrcd(xrcd) && !ibv_close_xrcd(same) && !ibv_close_device(other));
}

static void a_reply_to_a_datagram(void)
{
	struct ibv_qp_init_attr init = { NULL, cq, cq, NULL, { 4, 4, 1, 1 }, IBV_QPT_UD };
	struct ibv_qp *qp = ibv_create_qp(pd, &init);
	struct ibv_sge sge = { (uintptr_t)memory, 64, mr->lkey };
	struct ibv_recv_wr receive = { 0, NULL, &sge, 1 }, *bad_receive;
	union ibv_gid gid;

	CHECK(qp && !ibv_query_gid(context, 1, 0, &gid));
	struct ibv_ah_attr path = path_to(port.lid, &gid);
	struct ibv_send_wr wr = { .opcode = IBV_WR_SEND, .wr.ud = { ibv_create_ah(pd, &path), qp->qp_num, QKEY } }, *bad;

	bring_up(qp, qp, NULL);
	for (int i = 0; i < 2; i++) {
		CHECK(wr.wr.ud.ah && !ibv_post_recv(qp, &receive, &bad_receive) && !ibv_post_send(qp, &wr, &bad));
		struct ibv_wc wc = next(cq);

		CHECK(!wc.status && wc.byte_len == 40 && wc.wc_flags & IBV_WC_GRH && wc.slid == port.lid && wc.sl == 1 && wc.src_qp == qp->qp_num);
		CHECK(!ibv_destroy_ah(wr.wr.ud.ah));
		wr.wr.ud.ah = ibv_create_ah_from_wc(pd, &wc, (struct ibv_grh *)memory, 1);
	}
	CHECK(!ibv_destroy_ah(wr.wr.ud.ah) && !ibv_destroy_qp(qp));
}

/* Two QPs of one group, of which the sender wants none of its own. */
static void multicast_without_loopback(void)
{
	struct ibv_qp_init_attr_ex init = { NULL, cq, cq, NULL, { 4, 4, 1, 1 }, IBV_QPT_UD, .pd = pd,
					    .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS };
	const union ibv_gid group = { { 0xff, 0x12, [15] = 1 } };
	struct ibv_ah_attr path = path_to(0xc001, &group);
	struct ibv_sge sge = { (uintptr_t)memory, 64, mr->lkey };
	struct ibv_recv_wr receive = { 0, NULL, &sge, 1 }, *bad_receive;
	struct ibv_send_wr wr = { 0, .opcode = IBV_WR_SEND, IBV_SEND_SIGNALED, .wr.ud = { ibv_create_ah(pd, &path), 0xffffff, QKEY } }, *bad;
	struct ibv_qp *qps[2];
	struct ibv_wc wc;

	for (int i = 0; i < 2; i++, init.create_flags = IBV_QP_CREATE_BLOCK_SELF_MCAST_LB) {
		CHECK(wr.wr.ud.ah && (qps[i] = ibv_create_qp_ex(context, &init)));
		bring_up(qps[i], qps[i], NULL);
		CHECK(!ibv_attach_mcast(qps[i], &group, 0xc001) && !ibv_post_recv(qps[i], &receive, &bad_receive));
	}
	CHECK(!ibv_post_send(qps[1], &wr, &bad));
	for (int i = 0; i < 2; i++) {
		wc = next(cq);
		CHECK(!wc.status && wc.qp_num == qps[wc.opcode == IBV_WC_SEND]->qp_num);
	}
	CHECK(!ibv_poll_cq(cq, 1, &wc) && !ibv_destroy_ah(wr.wr.ud.ah));
	for (int i = 0; i < 2; i++)
		CHECK(!ibv_detach_mcast(qps[i], &group, 0xc001) && !ibv_destroy_qp(qps[i]));
}

static void mistakes(void)
{
	struct ibv_context *other = open_device(name);
	struct ibv_cq *foreign = ibv_create_cq(other, 1, NULL, NULL, 0);
	struct ibv_qp_init_attr init = { NULL, foreign, cq, NULL, { 1, 1, 1, 1 }, IBV_QPT_RC };
	struct ibv_send_wr wr = {}, *bad = NULL;
	struct ibv_qp *qp = looped(cq, NULL);
	struct ibv_wc wc;

	FAILS(ibv_create_qp(pd, &init), EINVAL);
	init.send_cq = (void *)qp;
	FAILS(ibv_create_qp(pd, &init), EINVAL);
	FAILS(ibv_reg_mr((void *)cq, memory, 8, 0), EINVAL);
	FAILS(ibv_reg_mr(pd, NULL, 8, 0), EFAULT);
	FAILS(open_domain(context, 999, O_CREAT), EBADF);
	FAILS(ibv_qp_to_qp_ex(qp), EOPNOTSUPP);
	FAILS(ibv_import_pd(context, 1), EOPNOTSUPP);
	CHECK(ibv_destroy_cq((void *)qp) == EINVAL && ibv_poll_cq((void *)qp, 1, &wc) < 0);
	CHECK(ibv_post_send((void *)cq, &wr, &bad) == EINVAL && bad == &wr);
	wr.num_sge = -1;
	CHECK(ibv_post_send(qp, &wr, &bad) == ENOMEM);

	/* A region cannot go while a window is bound to it, and stays whole. */
	struct ibv_mr *bound = ibv_reg_mr(pd, memory, 8, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
	struct ibv_mw *mw = ibv_alloc_mw(pd, IBV_MW_TYPE_1);
	struct ibv_mw_bind bind = { .bind_info = { bound, (uintptr_t)memory, 8, IBV_ACCESS_REMOTE_WRITE } };

	CHECK(bound && mw && !ibv_bind_mw(qp, mw, &bind) && next(cq).opcode == IBV_WC_BIND_MW && ibv_dereg_mr(bound) == EBUSY);
	CHECK(!copy((uintptr_t)memory + 8, mr, (uintptr_t)memory, mw->rkey) && !ibv_dealloc_mw(mw) && !ibv_dereg_mr(bound));

	/* A child has none of its parent's objects, and can open the device for itself. */
	int status;
	pid_t child = fork();

	if (!child)
		exit(!(ibv_destroy_qp(qp) == EINVAL && ibv_close_device(context) == -1 && ibv_alloc_pd(open_device(name))));
	CHECK(waitpid(child, &status, 0) == child && status == 0);
	CHECK(!run(qp, (struct ibv_send_wr){ .opcode = IBV_WR_RDMA_WRITE }) && !ibv_destroy_qp(qp) && ibv_destroy_qp(qp) == EINVAL);
	CHECK(!ibv_close_device(other) && ibv_destroy_cq(foreign) == EINVAL);
}

int main(int argc, char **argv)
{
	context = open_device(name = argv[1]);
	CHECK((pd = ibv_alloc_pd(context)) && (cq = ibv_create_cq(context, 100, NULL, NULL, 0)));
	CHECK((mr = ibv_reg_mr(pd, memory, sizeof(memory), WRITABLE)));
	sizes_and_chains();
	regions();
	an_srq_with_two_cqs();
	chains_of_an_srq(1);
	chains_of_an_srq(2);
	channels_and_timestamps();
	a_waiting_thread_is_cancelled();
	a_shared_target();
	a_reply_to_a_datagram();
	multicast_without_loopback();
	if (argc > 2)
		mistakes();
	CHECK(!ibv_dereg_mr(mr) && !ibv_destroy_cq(cq) && !ibv_dealloc_pd(pd) && !ibv_close_device(context));
	puts("as libmlx4");
	return 0;
}
