export { MeshDispatcher, type MeshDispatcherOptions } from './dispatcher';
