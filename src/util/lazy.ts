/** For a module that is asked for in a loop: `require` looks it up afresh on every call. */
export function lazy<T extends object>(load: () => T): () => T {
  let loaded: T | undefined;
  return () => (loaded ??= load());
}
