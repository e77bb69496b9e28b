// Owners of what the operating system lends to a link: descriptors, doorbells and mapped memory.
#pragma once

#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <system_error>

#include "mailbox.h"

namespace moesaic {

class Descriptor {
 public:
  explicit Descriptor(int owned) : number_(owned) {
    if (owned < 0) throw std::system_error(errno, std::generic_category(), "a link needs another file descriptor");
  }
  Descriptor(const Descriptor&) = delete;
  ~Descriptor() { ::close(number_); }

  static int duplicate(int borrowed) { return fcntl(borrowed, F_DUPFD_CLOEXEC, 0); }
  int number() const { return number_; }

 private:
  const int number_;
};

// Wakes a thread that sleeps in poll(), from any thread or process. A ring is remembered until it is cleared.
class Doorbell : public Descriptor {
 public:
  Doorbell() : Descriptor(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {}
  explicit Doorbell(int borrowed) : Descriptor(duplicate(borrowed)) {}

  void ring() const { eventfd_write(number(), 1); }
  void clear() const {
    eventfd_t rings;
    eventfd_read(number(), &rings);
  }
};

// Memory that takes pages only as they are touched.
class Mapping {
 public:
  explicit Mapping(int64_t bytes) : Mapping(bytes, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1) {}
  Mapping(int64_t bytes, int flags, int file)
      : size(bytes), data(static_cast<char*>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, file, 0))) {
    if (data == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "cannot map a link's buffers");
  }
  Mapping(const Mapping&) = delete;
  ~Mapping() { munmap(data, size); }

  // The size of a peer's segment. Were the peer able to shrink it, this process would crash at the next access.
  static int64_t sealed_size(int file) {
    struct stat status;
    const int seals = fcntl(file, F_GET_SEALS);
    if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstat(file, &status)) throw ProtocolError("its memory is not sealed");
    return status.st_size;
  }

  const int64_t size;
  char* const data;
};

}  // namespace moesaic
