export { LinkerdClient, type LinkerdClientEvents } from './client';
export type { LinkerdClientOptions } from './options';
export { register, type RegisterOptions } from './register';
export { getCallerIdentity, serve, type ServedPort, type ServeOptions } from './inbound';
