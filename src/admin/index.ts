export { type AdminHandler, type AdminOptions, createAdminHandler } from './handler';
