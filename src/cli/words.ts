export const variantOf = (apiType: string): string =>
  apiType === 'DELTA_GRPC' ? 'Delta' : 'State of the World';

export const seconds = (ms: number): string => `${Number((ms / 1000).toFixed(ms < 1000 ? 3 : 1))}s`;

/** The local time of day. */
export const clockTime = (time: Date): string => time.toTimeString().slice(0, 8);
