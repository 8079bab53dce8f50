import { runInSlices } from '../util/slices';

/** Runs a long job between the process's other work. */
export function inSlices<T>(steps: Generator<void, T>): Promise<T> {
  return new Promise((resolve, reject) => {
    function* guarded(): Generator<void, void> {
      try {
        resolve(yield* steps);
      } catch (error) {
        reject(error instanceof Error ? error : new Error(String(error)));
      }
    }
    runInSlices(
      guarded(),
      () => true,
      () => undefined,
    );
  });
}
