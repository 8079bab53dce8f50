export { MeshDispatcher, type MeshDispatcherOptions } from './dispatcher';
export { createProxyHandler, type ProxyHandler, type ProxyHandlerOptions } from './proxy';
