/* Preloaded into each rank, on any driver. At exit it says how many receives came through a QP that another process made. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <stdio.h>

static int (*next_poll)(struct ibv_cq *, int, struct ibv_wc *);
static struct ibv_qp *(*next_create)(struct ibv_context *, struct ibv_qp_init_attr_ex *);
static char is_own[1 << 24];
static long receives, foreign;

static struct ibv_qp *create(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr)
{
	struct ibv_qp *qp = next_create(context, attr);

	if (qp)
		is_own[qp->qp_num] = 1;
	return qp;
}

static int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *wc)
{
	int count = next_poll(cq, most, wc);

	for (int i = 0; i < count; i++)
		if (!wc[i].status && wc[i].opcode & IBV_WC_RECV) {
			receives++;
			foreign += !is_own[wc[i].qp_num];
		}
	return count;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	struct ibv_context *(*next_open)(struct ibv_device *) = dlsym(RTLD_NEXT, "ibv_open_device");
	struct ibv_context *context = next_open(device);

	if (context) {
		next_poll = context->ops.poll_cq;
		context->ops.poll_cq = poll_cq;
		next_create = verbs_get_ctx(context)->create_qp_ex;
		verbs_get_ctx(context)->create_qp_ex = create;
	}
	return context;
}

__attribute__((destructor)) static void report(void)
{
	if (receives)
		printf("receives: %ld, through another process's target: %ld\n", receives, foreign);
}
