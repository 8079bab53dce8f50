// Moved.
export type { XdsClientOptions } from './xds-client';
