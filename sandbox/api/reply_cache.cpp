#include "api/reply_cache.h"

#include "common/sha256.h"

namespace tercet::sandbox {

Reply ReplyCache::once(const std::string& key, std::string_view request, const std::function<Reply()>& attempt) {
  if (key.size() > 255) throw HttpError(400, "Idempotency-Key must be at most 255 bytes");
  const std::string digest = sha256(request);
  std::unique_lock lock(mutex_);
  for (auto found = entries_.find(key); found != entries_.end(); found = entries_.find(key)) {
    const Entry& entry = found->second;
    if (entry.request_digest != digest)
      throw HttpError(422, "this Idempotency-Key was used for another request", "idempotency_request_mismatch");
    if (entry.reply) return *entry.reply;
    attempt_ended_.wait(lock);
  }
  entries_[key].request_digest = digest;
  lock.unlock();

  Reply reply;
  try {
    reply = attempt();
  } catch (...) {
    lock.lock();
    entries_.erase(key);
    attempt_ended_.notify_all();
    throw;
  }
  lock.lock();
  attempt_ended_.notify_all();
  if (reply.status >= 300) {  // another member's refusal
    entries_.erase(key);
    return reply;
  }
  entries_[key].reply = reply;
  oldest_first_.push_back(key);
  if (oldest_first_.size() > capacity_) {
    entries_.erase(oldest_first_.front());
    oldest_first_.pop_front();
  }
  return reply;
}

}  // namespace tercet::sandbox
