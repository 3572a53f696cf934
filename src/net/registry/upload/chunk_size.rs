//! Chooses the size of an upload's chunks, which shrink after a failure and then grow again.

/// A lost connection wastes at most this much, if the registry keeps the earlier chunks.
pub const CHUNK_SIZE: u64 = 64 << 20;
/// This is below nginx's default limit on the size of a request.
const MIN_CHUNK_SIZE: u64 = 512 << 10;
/// ECR refuses a smaller chunk, without saying so beforehand.
const USUAL_MIN_CHUNK_SIZE: u64 = 5 << 20;

pub struct ChunkSize {
    current: u64,
    min: u64,
    /// The registry refuses chunks that are much larger.
    max: u64,
    largest_accepted: u64,
    /// How many chunks must arrive in a row before the size doubles, and how many have.
    patience: u32,
    successes: u32,
    has_grown: bool,
}

impl ChunkSize {
    pub fn new(max: u64) -> Self {
        let max = max.min(CHUNK_SIZE);
        Self {
            current: max,
            min: MIN_CHUNK_SIZE,
            max,
            largest_accepted: 0,
            patience: 2,
            successes: 0,
            has_grown: false,
        }
    }

    pub fn get(&self) -> u64 {
        self.current.max(self.min)
    }

    /// Returns the limit that refusals have shown, if any.
    pub fn limit(&self) -> Option<u64> {
        (self.max < CHUNK_SIZE).then_some(self.max)
    }

    /// Obeys the registry's `OCI-Chunk-Min-Length`.
    pub fn set_min(&mut self, min: u64) {
        self.min = min.max(MIN_CHUNK_SIZE);
    }

    pub fn record_success(&mut self, length: u64) {
        self.largest_accepted = self.largest_accepted.max(length);
        self.successes += 1;
        if self.successes >= self.patience && self.current < self.max {
            self.current = self.get().saturating_mul(2).min(self.max);
            self.successes = 0;
            self.has_grown = true;
        }
    }

    /// A proxy that finds a body too large may just hang up. So growth that ends in a failure is
    /// tried less and less often.
    pub fn record_failure(&mut self) {
        if std::mem::take(&mut self.has_grown) {
            self.patience = self.patience.saturating_mul(8);
        }
        self.current = (self.current / 4).max(self.largest_accepted.min(USUAL_MIN_CHUNK_SIZE));
        self.successes = 0;
    }

    /// Lowers the limit after a request of `length` bytes was refused. Returns false if the request
    /// cannot be smaller, or its size cannot have been the reason.
    pub fn lower_limit(&mut self, length: u64) -> bool {
        if length <= self.min.max(self.largest_accepted) {
            return false;
        }
        self.max = (length / 4).max(self.min).max(self.largest_accepted);
        self.current = self.max;
        true
    }
}
