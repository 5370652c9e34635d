//! What each step of a trace is for.

const STEPS: [(&str, &str); 34] = [
    ("soft", "The card's own reset. It clears config space, which the driver then restores."),
    ("reopen", "Closing and opening the function makes the kernel restore what vfio-pci hides."),
    ("QUERY_FW", "How much memory the firmware runs in, and where its error buffer is."),
    ("MAP_FA", "Lends that memory, in blocks that are aligned to their size."),
    ("RUN_FW", "Starts the firmware. It hangs if anything has read the flash semaphore since the reset."),
    ("MOD_STAT_CFG", "Asks for the firmware's smallest pages."),
    (
        "QUERY_DEV_CAP",
        "The limits, the reserved numbers and the size of each kind of context. Flag bit 3 is XRC.",
    ),
    ("QUERY_PORT", "Whether the port can be InfiniBand or Ethernet."),
    (
        "SET_ICM_SIZE",
        "Announces the span of all context tables. The reply is the auxiliary pages that this takes.",
    ),
    ("MAP_ICM_AUX", "Lends those pages."),
    (
        "MAP_ICM",
        "Puts host memory behind part of a table. An object's entries need it before the object exists.",
    ),
    ("INIT_HCA", "Says where each table lies and how large it is, and fixes the size of CQEs."),
    ("QUERY_FUNC", "The true limits on EQs and UARs, on a card with system EQs."),
    ("SW2HW_EQ", "Creates an event queue. Its ring's MTTs were written straight into ICM."),
    ("MAP_EQ", "Sends asynchronous events to the first EQ."),
    ("NOP", "Ends with an event, to prove DMA and interrupts."),
    ("MAD_IFC", "A management packet for the card's own agent. LIDs and link state have no other interface."),
    ("SET_PORT", "Sets the port's largest MTU and its virtual lanes."),
    ("INIT_PORT", "Lets the link train."),
    ("QUERY_ADAPTER", "The board's id."),
    ("SW2HW_MPT", "Registers memory. `key` is the key rotated right by 8 bits."),
    ("SW2HW_CQ", "Creates a CQ. An XRC domain has one that nothing completes on, for its targets to name."),
    ("SW2HW_SRQ", "Creates an SRQ. An XRC one has `xrcd`, and `cqn` for its completions."),
    ("HW2SW_SRQ", "Stops an SRQ. Only then may its CQ be cleaned, and only after that its number be reused."),
    ("RST2INIT_QP", "Gives the card a QP. XRC is service 6. A target has `xrcd`, and bit 23 in its number."),
    ("INIT2RTR_QP", "Names the peer: its LID, its QP, the MTU and the first PSN to expect."),
    ("RTR2RTS_QP", "Sets the first PSN to send, the time-out and the retry counts."),
    ("2RST_QP", "Takes a QP back. Its outstanding work ends without completions."),
    ("CLOSE_HCA", "Stops the adapter. Context memory can then be taken back."),
    ("UNMAP_FA", "Stops the firmware, and takes its memory back."),
    ("send", "The card fetches a WQE after its doorbell. On XRC, `control.srqn` names the remote SRQ."),
    ("receive", "The card takes the SRQ's next WQE, by the link in the one before it."),
    (
        "completion",
        "Bit 23 of `qpn` marks an XRC receive. Dword 2 then has its SRQ, and `wqe_index` the slot.",
    ),
    ("config", "Saving config space before the reset, restoring it, and enabling memory and bus mastering."),
];

pub fn of(step: &str) -> Option<&'static str> {
    STEPS.iter().find(|(name, _)| *name == step).map(|(_, text)| *text)
}
