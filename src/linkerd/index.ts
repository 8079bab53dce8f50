export { LinkerdClient, type LinkerdClientEvents } from './client';
export type { LinkerdClientOptions } from './options';
