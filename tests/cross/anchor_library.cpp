// Stands in for the bridge's DLL.
extern "C" int printf(const char* format, ...);

namespace cupola {

#ifdef _WIN32
__declspec(dllexport)
#endif
    void register_with_torch() {
  printf("registered\n");
}

}  // namespace cupola
