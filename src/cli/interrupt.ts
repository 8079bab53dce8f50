const SIGNALS = ['SIGINT', 'SIGTERM'] as const;

/** Resolves at Ctrl-C or SIGTERM. A second signal ends the process as usual. */
export function untilInterrupted(): Promise<void> {
  return new Promise(resolve => {
    const stop = (): void => {
      for (const signal of SIGNALS) process.off(signal, stop);
      resolve();
    };
    for (const signal of SIGNALS) process.on(signal, stop);
  });
}
