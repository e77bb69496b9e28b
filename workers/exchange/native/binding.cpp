// The mailboxes' part of the Python binding. `_native.pyi` has the signatures.
#include "../../kernels/native/binding.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>

#include "caller.h"
#include "server.h"

namespace moesaic {
namespace {

using namespace nb::literals;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

PyObject* link_lost_error = PyExc_ConnectionError;

// Objects that threads share are owned by C++ alone, so that their last owner never needs the GIL to let go.
template <class T>
struct Shared {
  std::shared_ptr<T> object;
  T* operator->() const { return object.get(); }
};

// A reason can come from the peer, so it may not be valid text.
nb::object failure_of(const Failure& failure) {
  if (!failure.is_set()) return nb::none();
  const auto [reason, is_note] = failure.get();
  return nb::make_tuple(nb::bytes(reason.data(), reason.size()), is_note);
}

template <class Call>
void run(RecordingKernels* kernels, const Call& call) {
  if (kernels) return kernels->run(call);
  nb::gil_scoped_release release;
  call();
}

nb::object view(char* data, int64_t bytes) { return nb::steal(PyMemoryView_FromMemory(data, bytes, PyBUF_WRITE)); }

void bind_caller(nb::module_& module) {
  using Own = Shared<Channel>;
  const auto tcp = [](Own& self) -> TcpChannel& { return dynamic_cast<TcpChannel&>(*self.object); };
  nb::class_<Own>(module, "Channel")
      .def_static("shared", [](int peers_bell) { return Own{std::make_shared<SharedChannel>(peers_bell)}; })
      .def_static("tcp", [](int socket, const Terms& terms) { return Own{std::make_shared<TcpChannel>(socket, terms)}; })
      .def("lose", [](Own& self, const std::string& reason) { self->lose(reason); }, WithoutGil())
      .def("pump", [=](Own& self) {
        while (tcp(self).stream()->pump(false)) continue;
        return tcp(self).stream()->received_bytes();
      }, WithoutGil())
      .def_prop_ro("failure", [=](Own& self) { return failure_of(tcp(self).failure); })
      .def_prop_ro("failure_bell", [=](Own& self) { return tcp(self).failure.bell.number(); });

  using Slots = std::vector<std::pair<std::vector<int64_t>, int64_t>>;
  nb::class_<Shared<Caller>>(module, "Caller")
      .def("__init__",
           [](Shared<Caller>* self, const Terms& terms, uintptr_t memory, const Slots& offsets,
              const std::vector<std::optional<Own>>& peers) {
             std::vector<Caller::Slot> slots;
             for (const auto& [requests, replies] : offsets) slots.push_back({requests, replies});
             std::vector<std::shared_ptr<Channel>> channels;
             for (const auto& peer : peers) channels.push_back(peer ? peer->object : nullptr);
             new (self) Shared<Caller>{std::make_shared<Caller>(terms, reinterpret_cast<char*>(memory), slots, channels)};
           })
      .def("put",
           [](Shared<Caller>& self, RecordingKernels* kernels, int slot, int layer, uintptr_t counts) {
             run(kernels, [=] { self->put(slot, layer, reinterpret_cast<const int32_t*>(counts)); });
           },
           "kernels"_a.none(), "slot"_a, "layer"_a, "counts"_a)
      .def("wait", [](Shared<Caller>& self, RecordingKernels* kernels, int slot) { run(kernels, [=] { self->wait(slot); }); },
           "kernels"_a.none(), "slot"_a)
      .def("drain", [](Shared<Caller>& self) { self->drain(); }, WithoutGil())
      .def("times",
           [](Shared<Caller>& self, int slot) {
             nb::dict all;
             for (const auto& [peer, t] : self->times(slot))
               all[nb::int_(peer)] = nb::make_tuple(t.started_ns, t.ended_ns, t.put_ns, t.sent_ns, t.receiving_ns, t.received_ns);
             return all;
           })
      .def_prop_ro("bell", [](Shared<Caller>& self) { return self->bell(); })
      .def_prop_ro("waited_ns", [](Shared<Caller>& self) { return self->waited_ns; })
      .def_prop_ro("experts_ns", [](Shared<Caller>& self) { return self->experts_ns; })
      .def_prop_ro("moved_ns", [](Shared<Caller>& self) { return self->moved_ns.load(); });
}

void bind_inbox(nb::module_& module) {
  using Own = Shared<Inbox>;
  nb::class_<Own>(module, "Inbox")
      .def_static("shared",
                  [](const Terms& terms, uint32_t max_rows, int segment, uint32_t peer, int callers_bell) {
                    const auto memory = std::make_shared<Mapping>(Mapping::sealed_size(segment), MAP_SHARED, segment);
                    return Own{std::make_shared<SharedInbox>(terms, max_rows, memory, peer, callers_bell)};
                  })
      .def_static("tcp",
                  [](const Terms& terms, uint32_t max_rows, int socket) {
                    return Own{std::make_shared<TcpInbox>(terms, max_rows, socket)};
                  })
      .def("send_heartbeat", [](Own& self) { if (self->stream()) self->stream()->send_heartbeat(); }, WithoutGil())
      .def("send_note", [](Own& self, const std::string& note) { if (self->stream()) self->stream()->send_note(note); }, WithoutGil())
      .def("fail", [](Own& self, const std::string& note) { self->failure.set(note, true); })
      .def("call",
           [](Own& self, const Terms& terms) {
             const Header& header = self->call.header;
             return nb::make_tuple(header.layer, header.rows, header.size, view(self->call.request, terms.request_bytes(header.rows)),
                                   view(self->call.reply, terms.reply_bytes(header)));
           })
      .def_prop_ro("failure", [](Own& self) { return failure_of(self->failure); })
      .def_prop_ro("failure_bell", [](Own& self) { return self->failure.bell.number(); });
}

void bind_server(nb::module_& module) {
  using Tables = std::vector<std::tuple<Numbers, uintptr_t, uintptr_t>>;
  nb::class_<Server>(module, "Server")
      .def(nb::init<Terms, bool>())
      .def("serve",
           [](Server& self) {
             std::vector<Shared<Inbox>> inboxes;
             for (const auto& inbox : self.serve()) inboxes.push_back({inbox});
             return inboxes;
           },
           WithoutGil())
      .def("stop", &Server::stop, WithoutGil())
      .def("add", [](Server& self, Shared<Inbox>& inbox) { self.add(inbox.object); }, WithoutGil())
      .def("remove", [](Server& self, Shared<Inbox>& inbox) { self.remove(inbox.object); }, WithoutGil())
      .def("use_experts",
           [](Server& self, RecordingKernels* kernels, const Tables& given) {
             std::vector<Server::Table> tables;
             for (const auto& [format, blobs, slots] : given)
               tables.push_back({from_python<ExpertFormat>(format), reinterpret_cast<void*>(blobs), reinterpret_cast<int32_t*>(slots)});
             self.use_experts(kernels, tables);
           },
           "kernels"_a.none(), "tables"_a, WithoutGil())
      .def("compute_nothing", &Server::compute_nothing)
      .def("lock", &Server::lock, WithoutGil())
      .def("unlock", &Server::unlock)
      .def("totals",
           [](const Server& self) {
             const Server::Totals totals = self.totals();
             return std::tuple(totals.pairs, totals.expert_passes, totals.busy_ns, totals.pass_started_ns);
           })
      .def("take_rows", &Server::take_rows)
      .def("set_large_call_pairs", [](Server& self, int64_t pairs) { self.policy.large_call_pairs = pairs; })
      .def_prop_ro("bell", &Server::bell);
}

// Only so that a test can compare it with the policy in Python.
void bind_policy(nb::module_& module) {
  using Calls = std::vector<std::tuple<uint64_t, int, int64_t, double>>;
  const auto convert = [](const Calls& given) {
    std::vector<WaitingCall> calls;
    for (const auto& [caller, layer, pairs, since_s] : given) calls.push_back({caller, layer, pairs, since_s});
    return calls;
  };
  nb::class_<MergePolicy>(module, "MergePolicy")
      .def("__init__", [](MergePolicy* self, int layers, int64_t pairs) { (new (self) MergePolicy(layers))->large_call_pairs = pairs; })
      .def("arrived", [=](MergePolicy& self, const Calls::value_type& call) { self.arrived(convert({call})[0]); })
      .def("served", [=](MergePolicy& self, const Calls& calls, double started_s, double ended_s) { self.served(convert(calls), started_s, ended_s); })
      .def("choose", [=](MergePolicy& self, const Calls& calls, double now_s) {
        const auto decision = self.choose(convert(calls), now_s);
        return std::pair(decision.layer, decision.wait_s);
      });
}

}  // namespace

void bind_mailboxes(nb::module_& module) {
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const LinkLost& error) {
      PyErr_SetString(link_lost_error, error.what());
    }
  });
  module.def("raise_on_lost_link", [](nb::type_object error) { link_lost_error = error.release().ptr(); });
  module.def("mailboxes_bytes", mailboxes_at);
  nb::class_<Terms>(module, "Terms").def(nb::init<uint32_t, uint32_t, uint32_t, int64_t, std::vector<int64_t>, bool>());
  bind_caller(module);
  bind_inbox(module);
  bind_server(module);
  bind_policy(module);
}

}  // namespace moesaic
