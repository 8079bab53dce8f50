/** The method by which an object tells `util.inspect` what to show. */
export const INSPECT = Symbol.for('nodejs.util.inspect.custom');
